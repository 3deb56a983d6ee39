"""`fastrl compare`: its rows, their statistics, and the table and the figure that show them."""
