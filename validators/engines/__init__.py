"""What each engine version serves, refuses or silently misreads. `validate --for` and `convert --for` share it."""
