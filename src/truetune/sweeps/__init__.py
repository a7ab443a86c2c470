"""Sweeps: many ordinary runs, whose settings Optuna chooses."""
