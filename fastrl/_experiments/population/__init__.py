"""`fastrl.Population`, and the places where its members train."""
