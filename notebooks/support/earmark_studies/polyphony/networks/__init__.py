"""The networks of Abeßer et al., and their inputs."""
