"""What runs in each trainer. Of these modules, the controller imports only `config`."""
