"""One module for each symptom, from a recorded step to a finding."""
