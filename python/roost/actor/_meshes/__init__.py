"""The meshes of hosts, procs and actors that programs use, and the options for spawning them."""
