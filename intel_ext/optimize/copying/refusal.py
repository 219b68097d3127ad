"""How copying gives up."""


class CopyRefused(TypeError, ValueError):
    """The cause may be the kind of an attribute, or the state that the model is in."""

    def __str__(self) -> str:
        return f"intel_ext cannot make a faithful copy: {self.args[0]}; inplace=True needs none"
