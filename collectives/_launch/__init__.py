"""`collectives run`. `roster` decides what each rank's end means, and `launcher` does as it says."""
