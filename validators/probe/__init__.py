"""Run the model on a CPU, to tell a faulty checkpoint from a faulty engine."""
