"""The workload of `soloq demo`: real tasks on a real store, with every count checked."""
