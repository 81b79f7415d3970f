// The thread that launches pending messages for which nobody waits. It never takes the GIL.
#pragma once

#include "channel.h"

// Both need the device's lock.
void watch(Channel *channel);
void unwatch(Channel *channel);
