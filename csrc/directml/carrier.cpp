// Records our work in place of a torch-directml operation's, the "carrier" (see docs/directml.md).
//
// This is C++ so that no Python code, and hence no signal handler or exception, can run between
// diverting DirectML's methods and restoring them.
#include <stdint.h>
#include <stdlib.h>

#include "../export.h"

namespace {

struct Guid {
  uint32_t a;
  uint16_t b, c;
  uint8_t d[8];
};
constexpr Guid kCompiledOperator{0x6b15e56a, 0xbf5c, 0x4902, {0x92, 0xd8, 0xda, 0x3a, 0x65, 0x0a, 0xfe, 0xa4}};

struct Buffer {
  void* resource;
  uint64_t offset, size;
};  // DML_BUFFER_BINDING
struct Binding {
  int32_t type;
  const Buffer* buffer;
};  // DML_BINDING_DESC
struct TableDesc {
  void* dispatchable;
  uint64_t cpu, gpu;
  uint32_t size;
};  // DML_BINDING_TABLE_DESC
struct Barrier {
  int32_t type, flags;
  void* resources[3];
};  // D3D12_RESOURCE_BARRIER
constexpr int32_t kBufferBinding = 1, kUavBarrier = 2;

// Vtable slots.
enum { kQueryInterface, kAddRef, kRelease, kGetGpuAddress = 11 };
enum { kBindOutputs = 9, kBindTemporary, kResetTable = 12, kGetDeviceRemovedReason = 15 };
enum { kDispatch = 14, kSetPipeline = 25, kBarrier, kSetRootSignature = 29, kSetRootConstants = 35, kSetRootUav = 41 };

template <class Result = void, class... Args> Result call(void* object, int slot, Args... args) {
  return ((Result (*)(void*, Args...))(*(void***)object)[slot])(object, args...);
}

constexpr uint32_t kBuffers = 5, kConstants = 20;
constexpr int kMostSteps = 3;
constexpr int32_t kNoInterface = 0x80004002, kNotRecorded = 0x80004005, kOutOfMemory = 0x8007000e;
constexpr int32_t kBadTensor = 0x80070057;  // E_INVALIDARG

// A shader if it has a pipeline. Otherwise a DirectML dispatchable, whose tensors are its inputs,
// its output and its temporary, in this order.
struct Step {
  void *pipeline, *dispatchable;
  uint32_t groups_x, groups_y, inputs, tensor_count;
  struct {
    char* impl;
    uint64_t bytes;
  } tensors[kBuffers];
  uint32_t constants[kConstants];
};

// What stays the same from ride to ride, and what the last one saw.
struct Carrier {
  void *device, *recorder, *binding_table, *root_signature;
  void** entries[3];  // in DirectML's vtables: CreateBindingTable, BindInputs, RecordDispatch
  int32_t impl_offset, core_offset, refresh_slot, buffer_slot, attach_slot;  // see bridge.py
  TableDesc table;
  Buffer first_input;
  int32_t recordings, result;
};

struct Ride {
  Carrier& carrier;
  const Step* steps;
  int64_t count;
  Buffer buffers[kMostSteps][kBuffers];
};
thread_local Ride* ride;  // null on other threads, whose calls pass through

int32_t (*create_table)(void*, const TableDesc*, const Guid*, void**);
void (*bind_inputs)(void*, uint32_t, const Binding*);
void (*record_dispatch)(void*, void*, void*, void*);

void* core_of(const Carrier& carrier, char* impl) { return *(void**)(impl + carrier.core_offset); }

Buffer buffer_of(const Carrier& carrier, char* impl) {
  Buffer buffer{};
  if (void* core = core_of(carrier, impl)) {
    call(core, carrier.refresh_slot);
    call(core, carrier.buffer_slot, &buffer.resource, &buffer.offset, &buffer.size);
    if (buffer.resource) call<uint32_t>(buffer.resource, kRelease);  // it came with a reference; the tensor has its own
  }
  return buffer;
}

// A COM object that owns all that a ride gave the GPU. torch-directml keeps the carrier's output until the GPU
// is done, and that keeps this. Otherwise a buffer or an operator could be destroyed with work still queued on it.
struct Luggage {
  void* const* vtable;
  uint32_t references, count;
  void* objects[1 + kMostSteps * (1 + kBuffers)];

  static Luggage* make() {
    static void* const methods[] = {(void*)query_interface, (void*)add_ref, (void*)release};
    auto* self = (Luggage*)malloc(sizeof(Luggage));
    if (self) *self = {methods, 1, 0, {}};
    return self;
  }
  void hold(void* object) { call<uint32_t>(objects[count++] = object, kAddRef); }

  static int32_t query_interface(Luggage*, const Guid*, void** out) { return *out = nullptr, kNoInterface; }
  static uint32_t add_ref(Luggage* self) { return __atomic_add_fetch(&self->references, 1, __ATOMIC_RELAXED); }
  static uint32_t release(Luggage* self) {
    if (uint32_t left = __atomic_sub_fetch(&self->references, 1, __ATOMIC_ACQ_REL)) return left;
    while (self->count) call<uint32_t>(self->objects[--self->count], kRelease);
    free(self);
    return 0;
  }
};

// Finds the steps' buffers, and puts all that they use in the luggage.
bool pack(Ride& ride, Luggage& luggage) {
  if (ride.count > kMostSteps) return false;
  luggage.hold(ride.carrier.root_signature);
  for (int i = 0; i < ride.count; ++i) {
    const Step& step = ride.steps[i];
    luggage.hold(step.pipeline ? step.pipeline : step.dispatchable);
    for (uint32_t t = 0; t < step.tensor_count; ++t) {
      Buffer& buffer = ride.buffers[i][t] = buffer_of(ride.carrier, step.tensors[t].impl);
      if (!buffer.resource || buffer.size < (step.tensors[t].bytes + 3) / 4 * 4) return false;
      luggage.hold(core_of(ride.carrier, step.tensors[t].impl));
    }
  }
  return true;
}

void record_shader(const Carrier& carrier, const Step& step, const Buffer* buffers, void* list) {
  call(list, kSetRootSignature, carrier.root_signature);
  call(list, kSetPipeline, step.pipeline);
  for (uint32_t i = 0; i < step.tensor_count; ++i)
    call(list, kSetRootUav, i, call<uint64_t>(buffers[i].resource, kGetGpuAddress) + buffers[i].offset);
  call(list, kSetRootConstants, kBuffers, kConstants, step.constants, 0u);
  call(list, kDispatch, step.groups_x, step.groups_y, 1u);
}

int32_t record_operator(const Carrier& carrier, const Step& step, const Buffer* buffers, void* list) {
  TableDesc desc = carrier.table;
  desc.dispatchable = step.dispatchable;
  void* table = carrier.binding_table;
  if (int32_t result = call<int32_t>(table, kResetTable, &desc); result < 0) return result;
  Binding bindings[kBuffers];
  for (uint32_t i = 0; i < kBuffers; ++i) bindings[i] = {kBufferBinding, buffers + i};
  if (step.inputs) bind_inputs(table, step.inputs, bindings);
  if (step.tensor_count > step.inputs) call(table, kBindOutputs, 1u, bindings + step.inputs);
  if (step.tensor_count > step.inputs + 1) call(table, kBindTemporary, bindings + step.inputs + 1);
  record_dispatch(carrier.recorder, list, step.dispatchable, table);
  return call<int32_t>(carrier.device, kGetDeviceRemovedReason);  // the only sign of a bad binding
}

// When torch-directml has dropped the carrier from its cache, an initializer comes before it.
bool is_compiled_operator(void* dispatchable) {
  void* compiled;
  if (!dispatchable || call<int32_t>(dispatchable, kQueryInterface, &kCompiledOperator, &compiled) < 0) return false;
  call<uint32_t>(compiled, kRelease);
  return true;
}

int32_t on_create_table(void* device, const TableDesc* desc, const Guid* iid, void** table) {
  if (ride) ride->carrier.table = desc && is_compiled_operator(desc->dispatchable) ? *desc : TableDesc{};
  return create_table(device, desc, iid, table);
}

void on_bind_inputs(void* table, uint32_t count, const Binding* bindings) {
  if (!ride || !ride->carrier.table.dispatchable) return bind_inputs(table, count, bindings);
  if (count && bindings->type == kBufferBinding) ride->carrier.first_input = *bindings->buffer;
}

void on_record_dispatch(void* recorder, void* list, void* dispatchable, void* table) {
  if (!ride || dispatchable != ride->carrier.table.dispatchable)
    return record_dispatch(recorder, list, dispatchable, table);
  Carrier& carrier = ride->carrier;
  if (carrier.recordings++) return;
  carrier.result = 0;
  for (int64_t i = 0; i < ride->count && carrier.result >= 0; ++i) {
    Barrier barrier{kUavBarrier, 0, {}};
    if (i) call(list, kBarrier, 1u, &barrier);
    if (ride->steps[i].pipeline) record_shader(carrier, ride->steps[i], ride->buffers[i], list);
    else carrier.result = record_operator(carrier, ride->steps[i], ride->buffers[i], list);
  }
}

template <class Method> struct Diversion {
  void** entry;
  Method*& original;

  Diversion(void** entry, Method*& original, Method* replacement) : entry(entry), original(original) {
    original = (Method*)*entry;
    __atomic_store_n(entry, (void*)replacement, __ATOMIC_RELEASE);
  }
  ~Diversion() { __atomic_store_n(entry, (void*)original, __ATOMIC_RELEASE); }
};

}  // namespace

EXPORT void dml_buffer_of(const Carrier* carrier, char* impl, Buffer* buffer) { *buffer = buffer_of(*carrier, impl); }

// Returns call_object(operation), a Python call that runs the carrier and gives its output. One ride at a time.
EXPORT char* dml_ride(Carrier* carrier, const Step* steps, int count, char* (*call_object)(void*), void* operation) {
  // Before the diversion, because refreshing a view may dispatch a copy.
  Ride current{*carrier, steps, count, {}};
  Luggage* luggage = Luggage::make();
  int32_t refusal = !luggage ? kOutOfMemory : pack(current, *luggage) ? 0 : kBadTensor;
  if (refusal) current.count = 0;

  Diversion tables(carrier->entries[0], create_table, on_create_table);
  Diversion inputs(carrier->entries[1], bind_inputs, on_bind_inputs);
  Diversion dispatches(carrier->entries[2], record_dispatch, on_record_dispatch);
  carrier->table = {}, carrier->recordings = 0, carrier->result = kNotRecorded;
  ride = &current;
  char* output = call_object(operation);
  ride = nullptr;
  if (refusal) carrier->result = refusal;
  if (!luggage || (carrier->recordings && !output)) return output;  // with nothing to keep it, it must stay for ever
  if (carrier->recordings)
    call(core_of(*carrier, *(char**)(output + carrier->impl_offset)), carrier->attach_slot, luggage);
  Luggage::release(luggage);
  return output;
}
