"""What `roost train` does. It has no Python interface of its own: it is a user of `roost.ft`.

In the controller, `_command` checks the `_settings`, has `_dataset` turn the data into tokens and
`_models` find the model, and starts the job. Each trainer then runs `_training`.
"""
