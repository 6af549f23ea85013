// Paddle wraps the stream in a new object for each copy to or from a custom device, and each such object starts a thread
// for the stream's callbacks. That took most of a simulated step's time. This device has no callbacks, so this
// constructor, which is loaded before Paddle's own, starts no thread.

#include "paddle/phi/backends/callback_manager.h"

phi::CallbackManager::CallbackManager(stream::Stream* stream) : stream_(stream) {}
