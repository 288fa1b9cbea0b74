// The two moments at which autograd's device threads need our attention.
#pragma once

namespace devicehub {

// The engine makes its device threads once, at the first backward. If that came before
// activation, this adds the ones for our cards.
void add_missing_autograd_threads();

// A device thread tidies up after `backward()` has returned, which may take the GIL; that aborts
// the process if the interpreter is finalising by then. This waits until each thread is past it.
void settle_autograd_threads();

}  // namespace devicehub
