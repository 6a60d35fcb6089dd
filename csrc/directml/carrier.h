// What carrier.cpp, which records our work, shares with repeat.cpp, which records it again.
#pragma once

#include "layout.h"

// These have the layouts of their namesakes in DirectML.h.
struct DML_BUFFER_BINDING {
  void* Buffer;
  uint64_t Offset, SizeInBytes;
};
struct DML_BINDING_TABLE_DESC {
  void* Dispatchable;
  uint64_t CPUDescriptorHandle, GPUDescriptorHandle;
  uint32_t SizeInDescriptors;
};

constexpr uint32_t kBuffers = 8, kConstants = 48;

// A shader if it has a pipeline, and then all its buffers count as inputs. Otherwise a DirectML dispatchable, whose
// tensors are its inputs, its outputs and its temporary, in this order. A null impl is a tensor left out.
struct Step {
  void *pipeline, *root_signature;
  const uint32_t* constants;  // kConstants of them
  void* dispatchable;
  uint32_t groups_x, groups_y, inputs, outputs;
  uint64_t numbers;  // how many of the first constants are floats that the call was given
  Tensor* impls[kBuffers];
  uint64_t bytes[kBuffers];
};

// What stays the same from call to call, and what the last one saw.
struct Carrier {
  void *device, *recorder, *binding_table;
  void **create_table_entry, **bind_inputs_entry, **record_dispatch_entry;  // in DirectML's vtables
  Kernel kernel;                                                            // of the carrier's operator
  void* entry;
  Tensor* operands[3];
  DML_BINDING_TABLE_DESC table;
  DML_BUFFER_BINDING first_input;
  int32_t recordings, result;
};

// One thread records at a time. Giving the turn up also ends whatever an exception has cut short.
bool take_turn();
void give_up_turn();

// For the thread that has the turn. It runs no Python, and says whether the steps were recorded.
bool record_natively(Carrier&, const Step* steps, int count);

// Tells repeat.cpp what Python has recorded.
void note_recording(Carrier&, const Step* steps, int count);
