// CANN's cache of launch records, one for each thread. A hit skips phase one's work, and gives an
// executor for one launch. CANN finds a record by the call's arguments, or, between
// InitPTACacheThreadLocal and its counterpart, by a key that the client announces.
#pragma once

#include "nnopbase/executor.h"

namespace emulator {

// Gives the executor its key, and says whether the cache has the call.
bool lookUp(Executor& executor, const Word* words);

// Keeps a fresh executor's plan if this thread has announced a key for it.
void keepUnderAnnouncedKey(const Executor& executor);

// After a launch that spends the executor. One that repeats keeps its record to itself.
void keepUnderOwnKey(const Executor& executor);

}  // namespace emulator
