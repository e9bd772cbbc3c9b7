"""How the rows of the table read each family's inputs."""
