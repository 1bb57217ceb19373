// The part of the management core's interface that imbrex uses. A kernel runs when it is joined.
#pragma once

#include "sim/sunway/pipes.h"

int athread_init();
int athread_spawn(void (*kernel)(void*), void* argument);
int athread_join();

// On all six groups.
int athread_init_cgs();
int athread_spawn_cgs(void (*kernel)(void*), void* argument);
int athread_join_cgs();
