"""Takes the instructions that involve the host or a variable out of the step's hands, to make statements of them."""
