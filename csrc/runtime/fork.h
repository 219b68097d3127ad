// Keeps torch's threads from hanging a forked child.
//
// A child inherits GNU OpenMP's record of its parent's threads, but not the threads, and waits for
// them for ever. We start them where stock may not: to copy a model, and to pack its weights. So
// they are ended before each fork, and each side starts its own when it next needs them.
#pragma once

namespace intel_ext {

// Those of the calling thread's team. Does nothing inside a parallel region.
void end_idle_threads();

}  // namespace intel_ext
