"""The bird datasets: real recordings, simulators and their folds."""
