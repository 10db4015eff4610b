"""The RTX back end: scenes as plain USD, drawn by Isaac Sim's Replicator in a process of its own."""
