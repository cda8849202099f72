"""Training on packed documents (`examples.train`) and generating text (`examples.generate`)."""
