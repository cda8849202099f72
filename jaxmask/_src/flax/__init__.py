"""What the NNX and Linen modules and `attention_fn` share. Importing it loads no Flax."""
