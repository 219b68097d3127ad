// Linear layers that read one input run as one stage, in the place of the first.
#pragma once

#include "program/match.h"

namespace intel_ext::program {

void join_linear_layers(Editor& editor);

}  // namespace intel_ext::program
