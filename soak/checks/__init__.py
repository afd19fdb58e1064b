"""What must hold after a soak. Each check yields a line for each thing that is wrong."""
