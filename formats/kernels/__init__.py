"""What each kernel takes, with its reasons for declining a layer."""
