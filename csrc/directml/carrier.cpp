// Records our work in place of a torch-directml operation's, the "carrier" (see docs/directml.md).
//
// This is C++ so that no Python code, and hence no signal handler or exception, can run between
// diverting DirectML's methods and restoring them.
#include <stdint.h>

#include "../export.h"

namespace {

struct Guid { uint32_t a; uint16_t b, c; uint8_t d[8]; };
constexpr Guid kCompiledOperator{0x6b15e56a, 0xbf5c, 0x4902, {0x92, 0xd8, 0xda, 0x3a, 0x65, 0x0a, 0xfe, 0xa4}};
constexpr Guid kBindingTable{0x29c687dc, 0xde74, 0x4e3b, {0xab, 0x00, 0x11, 0x68, 0xf2, 0xfc, 0x3c, 0xfc}};

struct Buffer { void* resource; uint64_t offset, size; };                   // DML_BUFFER_BINDING
struct Binding { int32_t type; const Buffer* buffer; };                     // DML_BINDING_DESC
struct TableDesc { void* dispatchable; uint64_t cpu, gpu; uint32_t size; };  // DML_BINDING_TABLE_DESC
struct Barrier { int32_t type, flags; void* resources[3]; };                // D3D12_RESOURCE_BARRIER
constexpr int32_t kBufferBinding = 1, kUavBarrier = 2;

// Vtable slots.
enum { kQueryInterface = 0, kRelease = 2, kGetGpuAddress = 11 };
enum { kBindInputs = 8, kBindOutputs, kBindTemporary };
enum { kDispatch = 14, kSetPipeline = 25, kBarrier, kSetRootSignature = 29, kSetRootConstants = 35, kSetRootUav = 41 };

template <class Result = void, class... Args>
Result call(void* object, int slot, Args... args) {
  return ((Result (*)(void*, Args...))(*(void***)object)[slot])(object, args...);
}

constexpr uint32_t kBuffers = 5, kConstants = 20;

// A shader if it has a pipeline. Otherwise a DirectML dispatchable, whose buffers are its inputs,
// its output and its temporary, in this order.
struct Step {
  void *pipeline, *dispatchable;
  uint32_t groups_x, groups_y, inputs, buffer_count;
  Buffer buffers[kBuffers];
  uint32_t constants[kConstants];
};

// What stays the same from ride to ride, and what the last one saw.
struct Carrier {
  void *device, *recorder, *root_signature;
  void** entries[3];  // in DirectML's vtables: CreateBindingTable, BindInputs, RecordDispatch
  TableDesc table;
  Buffer first_input;
  int32_t recordings, result;
};

struct Ride { Carrier& carrier; const Step* steps; int64_t count; };
thread_local Ride* ride;  // null on other threads, whose calls pass through

int32_t (*create_table)(void*, const TableDesc*, const Guid*, void**);
void (*bind_inputs)(void*, uint32_t, const Binding*);
void (*record_dispatch)(void*, void*, void*, void*);

void record_shader(const Carrier& carrier, const Step& step, void* list) {
  call(list, kSetRootSignature, carrier.root_signature);
  call(list, kSetPipeline, step.pipeline);
  for (uint32_t i = 0; i < kBuffers; ++i) {
    const Buffer& buffer = step.buffers[i < step.buffer_count ? i : 0];  // none may stay unbound
    call(list, kSetRootUav, i, call<uint64_t>(buffer.resource, kGetGpuAddress) + buffer.offset);
  }
  call(list, kSetRootConstants, kBuffers, kConstants, step.constants, 0u);
  call(list, kDispatch, step.groups_x, step.groups_y, 1u);
}

int32_t record_operator(const Carrier& carrier, const Step& step, void* list) {
  TableDesc desc = carrier.table;
  desc.dispatchable = step.dispatchable;
  void* table;
  if (int32_t result = create_table(carrier.device, &desc, &kBindingTable, &table); result < 0) return result;
  Binding bindings[kBuffers];
  for (uint32_t i = 0; i < kBuffers; ++i) bindings[i] = {kBufferBinding, &step.buffers[i]};
  if (step.inputs) bind_inputs(table, step.inputs, bindings);
  if (step.buffer_count > step.inputs) call(table, kBindOutputs, 1u, bindings + step.inputs);
  if (step.buffer_count > step.inputs + 1) call(table, kBindTemporary, bindings + step.inputs + 1);
  record_dispatch(carrier.recorder, list, step.dispatchable, table);
  call<uint32_t>(table, kRelease);
  return 0;
}

int32_t on_create_table(void* device, const TableDesc* desc, const Guid* iid, void** table) {
  if (ride && desc) ride->carrier.table = *desc;
  return create_table(device, desc, iid, table);
}

void on_bind_inputs(void* table, uint32_t count, const Binding* bindings) {
  if (ride && count && bindings->type == kBufferBinding) ride->carrier.first_input = *bindings->buffer;
  bind_inputs(table, count, bindings);
}

void on_record_dispatch(void* recorder, void* list, void* dispatchable, void* table) {
  // When torch-directml has dropped the carrier from its cache, an initializer comes first.
  void* compiled;
  if (!ride || call<int32_t>(dispatchable, kQueryInterface, &kCompiledOperator, &compiled) < 0)
    return record_dispatch(recorder, list, dispatchable, table);
  call<uint32_t>(compiled, kRelease);

  Carrier& carrier = ride->carrier;
  if (carrier.recordings++ || carrier.table.dispatchable != dispatchable) return;
  carrier.result = 0;
  for (const Step* step = ride->steps; step < ride->steps + ride->count && carrier.result >= 0; ++step) {
    Barrier barrier{kUavBarrier, 0, {}};
    if (step > ride->steps) call(list, kBarrier, 1u, &barrier);
    if (step->pipeline) record_shader(carrier, *step, list);
    else carrier.result = record_operator(carrier, *step, list);
  }
}

template <class Method>
struct Diversion {
  void** entry;
  Method*& original;

  Diversion(void** entry, Method*& original, Method* replacement) : entry(entry), original(original) {
    original = (Method*)*entry;
    __atomic_store_n(entry, (void*)replacement, __ATOMIC_RELEASE);
  }
  ~Diversion() { __atomic_store_n(entry, (void*)original, __ATOMIC_RELEASE); }
};

}  // namespace

// Returns call_object(operation), a Python call that runs the carrier. One ride at a time.
EXPORT void* dml_ride(Carrier* carrier, const Step* steps, int64_t count, void* (*call_object)(void*), void* operation) {
  Diversion tables(carrier->entries[0], create_table, on_create_table);
  Diversion inputs(carrier->entries[1], bind_inputs, on_bind_inputs);
  Diversion dispatches(carrier->entries[2], record_dispatch, on_record_dispatch);
  carrier->table = {}, carrier->recordings = 0, carrier->result = int32_t(0x80004005);  // E_FAIL until recorded
  Ride current{*carrier, steps, count};
  ride = &current;
  void* result = call_object(operation);
  ride = nullptr;
  return result;
}
