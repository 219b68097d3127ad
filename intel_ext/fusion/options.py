"""Which rewrites are on. Pickled models hold this class: a new field needs a default."""

from dataclasses import dataclass

import torch

from ..ops.fused_call import Policy


@dataclass(frozen=True)
class Options:
    dtype: torch.dtype | None = None
    epilogues: bool = True  # residuals and activations
    conv_bn_folding: bool = True
    linear_bn_folding: bool = True
    weights_prepack: bool = True
    replace_dropout_with_identity: bool = True
    auto_kernel_selection: bool = True
    channels_last: bool = True
    graph_mode: bool = False  # set on the outermost module only
    winograd: bool = True
    aten_overrides: bool = True
    optimize_lstm: bool = True
    skip_padding: bool = False

    def override_families(self) -> int:
        """As csrc/overrides/overrides.h numbers them."""
        dtype = {torch.bfloat16: 4, torch.float16: 8, None: 0}.get(self.dtype, 0)
        return self.aten_overrides | self.optimize_lstm << 1 | dtype

    def policy(self) -> Policy:
        return Policy(
            self.dtype,
            prepack=self.weights_prepack,
            auto_kernel=self.auto_kernel_selection,
            winograd=self.winograd,
            # What is left gets the pass's defaults.
            open_ended=self.epilogues
            and self.conv_bn_folding
            and self.linear_bn_folding
            and self.weights_prepack
            and self.channels_last
            and self.aten_overrides,
        )
