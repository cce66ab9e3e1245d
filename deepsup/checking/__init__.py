"""Two dry steps that explain what is wrong with a network and its criterion."""
