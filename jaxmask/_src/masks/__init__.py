"""What is visible: the algebra of masks, and one file for each family."""
