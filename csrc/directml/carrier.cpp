// Records our work in place of a torch-directml operation's, the "carrier" (see docs/directml.md).
//
// This is C++ so that no Python code, and hence no signal handler or exception, can run between
// diverting DirectML's methods and restoring them.
#include "carrier.h"

#include "../export.h"
#include "signature.h"

namespace {

struct Guid {
  uint32_t a;
  uint16_t b, c;
  uint8_t d[8];
};
constexpr Guid kCompiledOperator{0x6b15e56a, 0xbf5c, 0x4902, {0x92, 0xd8, 0xda, 0x3a, 0x65, 0x0a, 0xfe, 0xa4}};

// These have the layouts, and the vtable slots, of their namesakes in DirectML.h and d3d12.h.
struct DML_BINDING_DESC {
  int32_t Type;
  const DML_BUFFER_BINDING* Desc;
};
struct D3D12_RESOURCE_BARRIER {
  int32_t Type, Flags;
  void* Transition[3];
};
constexpr int32_t DML_BINDING_TYPE_NONE = 0, DML_BINDING_TYPE_BUFFER = 1, D3D12_RESOURCE_BARRIER_TYPE_UAV = 2;

enum class ID3D12Resource { GetGPUVirtualAddress = 11 };
enum class IDMLDevice { GetDeviceRemovedReason = 15 };
enum class IDMLBindingTable { BindOutputs = 9, BindTemporaryResource = 10, Reset = 12 };
enum class ID3D12GraphicsCommandList {
  Dispatch = 14,
  SetPipelineState = 25,
  ResourceBarrier = 26,
  SetComputeRootSignature = 29,
  SetComputeRoot32BitConstants = 35,
  SetComputeRootUnorderedAccessView = 41
};
using List = ID3D12GraphicsCommandList;
using Buffer = DML_BUFFER_BINDING;
using Binding = DML_BINDING_DESC;
using TableDesc = DML_BINDING_TABLE_DESC;

constexpr int32_t kNotRecorded = 0x80004005, kOutOfMemory = 0x8007000e;
constexpr int32_t kBadStep = 0x80070057;  // E_INVALIDARG

struct Recording {
  Carrier& carrier;
  const Step* steps;
  int64_t count;
  Buffer (*buffers)[kBuffers];  // of each step
};
thread_local Recording* recording;  // null on other threads, whose calls pass through

int32_t (*create_table)(void*, const TableDesc*, const Guid*, void**);
void (*bind_inputs)(void*, uint32_t, const Binding*);
void (*record_dispatch)(void*, void*, void*, void*);

Buffer buffer_of(const Tensor* tensor) {
  Buffer buffer{};
  if (Core* core = tensor->core) {
    call(core, Core::Slot::Refresh);
    call(core, Core::Slot::GetBuffer, &buffer.Buffer, &buffer.Offset, &buffer.SizeInBytes);
    if (buffer.Buffer)
      call<uint32_t>(buffer.Buffer, IUnknown::Release);  // it came with a reference; the tensor has its own
  }
  return buffer;
}

// A COM object that owns all that a recording gave the GPU. torch-directml keeps the carrier's output until the GPU
// is done, and that keeps this. Otherwise a buffer or an operator could be destroyed with work still queued on it.
struct Holdings {
  void* const* vtable;
  uint32_t references, count;
  void** objects;

  static Holdings* make(int64_t steps) {
    static void* const methods[] = {(void*)query_interface, (void*)add_ref, (void*)release};
    auto* self = (Holdings*)malloc(sizeof(Holdings) + steps * (2 + kBuffers) * sizeof(void*));
    if (self) *self = {methods, 1, 0, (void**)(self + 1)};
    return self;
  }
  void hold(void* object) { call<uint32_t>(objects[count++] = object, IUnknown::AddRef); }

  static int32_t query_interface(Holdings*, const Guid*, void** out) { return *out = nullptr, kNoInterface; }
  static uint32_t add_ref(Holdings* self) { return __atomic_add_fetch(&self->references, 1, __ATOMIC_RELAXED); }
  static uint32_t release(Holdings* self) {
    if (uint32_t left = __atomic_sub_fetch(&self->references, 1, __ATOMIC_ACQ_REL)) return left;
    while (self->count) call<uint32_t>(self->objects[--self->count], IUnknown::Release);
    free(self);
    return 0;
  }
};

// Finds the steps' buffers, and puts all that they use in `held`.
bool pack(Recording& recording, Holdings& held) {
  for (int i = 0, operators = 0; i < recording.count; ++i) {
    const Step& step = recording.steps[i];
    if (!step.pipeline && (operators++ || uint64_t(step.inputs) + step.outputs >= kBuffers)) return false;
    if (step.inputs > kBuffers) return false;
    if (step.pipeline) held.hold(step.root_signature);
    held.hold(step.pipeline ? step.pipeline : step.dispatchable);
    for (uint32_t t = 0; t < kBuffers; ++t) {
      if (!step.impls[t]) continue;
      Buffer& buffer = recording.buffers[i][t] = buffer_of(step.impls[t]);
      if (!buffer.Buffer || buffer.SizeInBytes < (step.bytes[t] + 3) / 4 * 4) return false;
      held.hold(step.impls[t]->core);
    }
  }
  return true;
}

uint64_t address_of(const Buffer& buffer) {
  return call<uint64_t>(buffer.Buffer, ID3D12Resource::GetGPUVirtualAddress) + buffer.Offset;
}

void record_shader(const Carrier& carrier, const Step& step, const Buffer* buffers, void* list) {
  call(list, List::SetComputeRootSignature, step.root_signature);
  call(list, List::SetPipelineState, step.pipeline);
  // A driver may read a root parameter that the shader does not, so every one is set.
  for (uint32_t i = 0; i < step.inputs; ++i)
    call(list, List::SetComputeRootUnorderedAccessView, i,
         address_of(buffers[i].Buffer ? buffers[i] : carrier.first_input));
  call(list, List::SetComputeRoot32BitConstants, step.inputs, kConstants, step.constants, 0u);
  call(list, List::Dispatch, step.groups_x, step.groups_y, 1u);
}

int32_t record_operator(const Carrier& carrier, const Step& step, const Buffer* buffers, void* list) {
  TableDesc desc = carrier.table;
  desc.Dispatchable = step.dispatchable;
  void* table = carrier.binding_table;
  if (int32_t result = call<int32_t>(table, IDMLBindingTable::Reset, &desc); result < 0) return result;
  Binding bindings[kBuffers];
  for (uint32_t i = 0; i < kBuffers; ++i)
    bindings[i] = buffers[i].Buffer ? Binding{DML_BINDING_TYPE_BUFFER, buffers + i} : Binding{DML_BINDING_TYPE_NONE};
  const Binding* temporary = bindings + step.inputs + step.outputs;
  if (step.inputs) bind_inputs(table, step.inputs, bindings);
  if (step.outputs) call(table, IDMLBindingTable::BindOutputs, step.outputs, bindings + step.inputs);
  if (temporary->Desc) call(table, IDMLBindingTable::BindTemporaryResource, temporary);
  record_dispatch(carrier.recorder, list, step.dispatchable, table);
  return call<int32_t>(carrier.device, IDMLDevice::GetDeviceRemovedReason);  // the only sign of a bad binding
}

// When torch-directml has dropped the carrier from its cache, an initializer comes before it.
bool is_compiled_operator(void* dispatchable) {
  void* compiled;
  if (!dispatchable || call<int32_t>(dispatchable, IUnknown::QueryInterface, &kCompiledOperator, &compiled) < 0)
    return false;
  call<uint32_t>(compiled, IUnknown::Release);
  return true;
}

int32_t on_create_table(void* device, const TableDesc* desc, const Guid* iid, void** table) {
  if (recording) recording->carrier.table = desc && is_compiled_operator(desc->Dispatchable) ? *desc : TableDesc{};
  return create_table(device, desc, iid, table);
}

void on_bind_inputs(void* table, uint32_t count, const Binding* bindings) {
  if (!recording || !recording->carrier.table.Dispatchable) return bind_inputs(table, count, bindings);
  if (count && bindings->Type == DML_BINDING_TYPE_BUFFER) recording->carrier.first_input = *bindings->Desc;
}

void on_record_dispatch(void* recorder, void* list, void* dispatchable, void* table) {
  if (!recording || dispatchable != recording->carrier.table.Dispatchable)
    return record_dispatch(recorder, list, dispatchable, table);
  Carrier& carrier = recording->carrier;
  if (carrier.recordings++) return;
  carrier.result = 0;
  for (int64_t i = 0; i < recording->count && carrier.result >= 0; ++i) {
    D3D12_RESOURCE_BARRIER barrier{D3D12_RESOURCE_BARRIER_TYPE_UAV, 0, {}};
    if (i) call(list, List::ResourceBarrier, 1u, &barrier);
    if (recording->steps[i].pipeline) record_shader(carrier, recording->steps[i], recording->buffers[i], list);
    else carrier.result = record_operator(carrier, recording->steps[i], recording->buffers[i], list);
  }
}

bool is_turn_taken;
Carrier* diverted;

template <class Method> void divert(void** entry, Method*& original, Method* replacement) {
  original = (Method*)*entry;
  __atomic_store_n(entry, (void*)replacement, __ATOMIC_RELEASE);
}

void end_diversion() {
  if (!diverted) return;
  __atomic_store_n(diverted->create_table_entry, (void*)create_table, __ATOMIC_RELEASE);
  __atomic_store_n(diverted->bind_inputs_entry, (void*)bind_inputs, __ATOMIC_RELEASE);
  __atomic_store_n(diverted->record_dispatch_entry, (void*)record_dispatch, __ATOMIC_RELEASE);
  diverted = nullptr, recording = nullptr;
}

// run_carrier() gives the carrier's output, or null.
void record(Carrier& carrier, const Step* steps, int count, auto run_carrier) {
  // Before the diversion, because refreshing a view may dispatch a copy.
  Recording current{carrier, steps, count, (Buffer(*)[kBuffers])calloc(count + 1, sizeof(Buffer[kBuffers]))};
  Holdings* held = Holdings::make(count);
  int32_t refusal = !held || !current.buffers ? kOutOfMemory : pack(current, *held) ? 0 : kBadStep;
  if (refusal) current.count = 0;

  divert(carrier.create_table_entry, create_table, on_create_table);
  divert(carrier.bind_inputs_entry, bind_inputs, on_bind_inputs);
  divert(carrier.record_dispatch_entry, record_dispatch, on_record_dispatch);
  carrier.table = {}, carrier.recordings = 0, carrier.result = kNotRecorded;
  diverted = &carrier, recording = &current;
  Tensor* output = run_carrier();
  end_diversion();
  free(current.buffers);
  if (refusal) carrier.result = refusal;
  if (!held || (carrier.recordings && !output)) return;  // with nothing to keep it, it must stay for ever
  if (carrier.recordings) call(output->core, Core::Slot::Attach, held);
  Holdings::release(held);
}

}  // namespace

bool take_turn() { return !__atomic_exchange_n(&is_turn_taken, true, __ATOMIC_ACQUIRE); }

void give_up_turn() {
  end_diversion();
  __atomic_store_n(&is_turn_taken, false, __ATOMIC_RELEASE);
}

bool record_natively(Carrier& carrier, const Step* steps, int count) {
  Value values[3];
  for (int i = 0; i < 3; ++i) (values[i] = {{.tensor = carrier.operands[i]}, Value::kTensor}).tensor->retain();
  record(carrier, steps, count, [&] {
    Stack stack{{values, values + 3, values + 3}};
    carrier.kernel(&carrier.entry, 0, &stack);
    return values->tensor;
  });
  values->release();
  return carrier.recordings == 1 && !carrier.result;
}

EXPORT void dml_buffer_of(const Tensor* tensor, Buffer* buffer) { *buffer = buffer_of(tensor); }

// For Python, which gets its exceptions this way. `operation` runs the carrier, and `pause` lets other threads run.
// It returns the carrier's output, and a copy of the carrier as this call left it.
EXPORT PythonTensor* dml_record(Carrier* carrier, Carrier* outcome, PythonTensor* (*call_object)(void*), void* pause,
                                void* operation, const Step* steps, int count) {
  while (!take_turn())
    if (!call_object(pause)) return nullptr;
  bool is_alone = has_only_allocated;
  PythonTensor* output;
  record(*carrier, steps, count, [&] { return (output = call_object(operation)) ? output->tensor : nullptr; });
  has_only_allocated = is_alone && output;  // the carrier does not count
  note_recording(*carrier, steps, count);
  *outcome = *carrier;
  give_up_turn();
  return output;
}
