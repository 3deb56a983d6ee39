"""`fastrl tune`: its spaces, its trials, and the Optuna study that chooses and keeps them."""
