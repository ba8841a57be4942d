#pragma once

// What a test can ask of the double, beside the vendors' functions.

extern "C" {

// The next calls of a function give that status, after `passing` that work. A function goes by its
// entry's name in the tables. "*" is every call of the driver, and "moves" and "setup" are NCCL's
// work in the background. With double_hangs they wait until double_mend(), or NCCL's until an
// abort.
void double_fail(const char* function, int status, int passing, int failing);
void double_mend();
int double_calls(const char* function);
// As a GPU of AMD's at a fault: tells HSA's handlers, and aborts. `cause` is the event's bits.
void double_raise_hsa_event(int type, unsigned cause);
// Gives a stream work, as a kernel of torch's would.
void double_enqueue(void* stream, void (*work)(void*), void* argument);
// The only way from the host into a GPU's memory. Null if the address is not in one.
void* double_back_door(const void* address);
}

constexpr int double_hangs = -1;
