"""Other trainers on the same model. Each prints {"step": N} when step 1 and every fifth step is done."""
