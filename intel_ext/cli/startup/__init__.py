"""The folder that `intel-ext run` puts on PYTHONPATH. Any module here shadows the user's."""
