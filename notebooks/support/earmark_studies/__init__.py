"""Study code that only the notebooks import: protocols, simulators, run writing, figures and sweeps."""
