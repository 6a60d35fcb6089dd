// For the routes that ask for it: a call for which Python did nothing but allocate a result and make one recording is
// repeated without Python, whenever a call has the same signature (see docs/directml.md).
#include <stdlib.h>

#include "../export.h"
#include "carrier.h"
#include "signature.h"
#include "unwind.h"

thread_local bool has_only_allocated;

namespace {

constexpr int kMostSteps = 4, kMostAxes = 8;
constexpr uint64_t kMostKeptBytes = 64 << 10;
constexpr int8_t kKept = -1, kNew = kMostArguments;  // the other places are those of the arguments

struct Repeater : Counted {
  Kernel python;
  uint64_t plain_keys;  // above autograd, the only dispatch keys that a call may have; otherwise 0
  int32_t arguments;
  int32_t leaves_open;  // whether the route only hands its floats on to its shaders
};

struct Repeat {
  uint64_t signature;
  Carrier* carrier;
  int count;
  Step steps[kMostSteps];  // it owns their programs, and the tensors that it keeps, such as tables
  uint32_t constants[kMostSteps][kConstants];
  int8_t places[kMostSteps][kBuffers], result;
  int8_t words[kMostNumbers];  // for each open number, its place among the constants of the one step
  int64_t rank, sizes[kMostAxes], strides[kMostAxes];  // of a new result
  uint8_t dtype, adapter;

  void for_each_tensor(auto visit) {
    for (int i = 0; i < count; ++i)
      for (uint32_t t = 0; t < kBuffers; ++t)
        if (steps[i].impls[t]) visit(steps[i].impls[t], places[i][t]);
  }
  void for_each_program(IUnknown method) {
    for (int i = 0; i < count; ++i) {
      void* programs[] = {steps[i].pipeline, steps[i].root_signature, steps[i].dispatchable};
      for (void* program : programs)
        if (program) call<uint32_t>(program, method);
    }
  }
  bool binds(int8_t wanted) {
    bool found = false;
    for_each_tensor([&](Tensor*, int8_t place) { found |= place == wanted; });
    return found;
  }
};

// Empties its place.
void discard(Repeat*& repeat) {
  if (!repeat) return;
  repeat->for_each_tensor([](Tensor* tensor, int8_t place) { place == kKept ? tensor->release() : void(); });
  repeat->for_each_program(IUnknown::Release);
  free(repeat);
  repeat = nullptr;
}

// The call that Python is serving on this thread. Its tensors are only compared, so an exception may leave them here.
thread_local struct {
  uint64_t signature;
  Tensor* tensors[kMostArguments];
  Core* cores[kMostArguments];
  Repeat* recorded;

  int8_t place_of(Core* core) const {
    for (int8_t i = 0; i < kMostArguments; ++i)
      if (cores[i] == core) return i;
    return kKept;
  }
} watched;

constexpr int kBuckets = 256, kWays = 4;
Repeat* repeats[kBuckets][kWays];  // for the thread that has the turn
uint64_t era;                      // it is part of each signature, so counting it up forgets all

Repeat*& place_for(uint64_t signature) {
  Repeat **bucket = repeats[(signature >> 32) % kBuckets], **place = bucket + signature % kWays;
  for (int way = 0; way < kWays; ++way) {
    if (!bucket[way]) place = bucket + way;
    else if (bucket[way]->signature == signature) return bucket[way];
  }
  return *place;
}

Repeat* find(uint64_t signature) {
  Repeat* repeat = place_for(signature);
  return repeat && repeat->signature == signature ? repeat : nullptr;
}

// Whether the recording is all that the call was. One that left an argument out has worked on a copy of it.
bool complete(Repeat& repeat, const Value& returned) {
  if (returned.tag != Value::kTensor || !returned.tensor->is_directml()) return false;
  Tensor* result = returned.tensor;
  repeat.result = kNew;
  for (int8_t i = 0; i < kMostArguments; ++i) {
    if (watched.cores[i] && !repeat.binds(watched.place_of(watched.cores[i]))) return false;
    if (watched.tensors[i] == result) repeat.result = i;  // the last, which is `out`
  }
  uint64_t kept = 0;
  repeat.for_each_tensor([&](Tensor* tensor, int8_t& place) {
    if (place == kKept && tensor->core == result->core) place = kNew, tensor->release();
    else if (place == kKept) kept += tensor->core->count * tensor->core->item_size;
  });
  if (kept > kMostKeptBytes || repeat.result != kNew) return kept <= kMostKeptBytes;
  repeat.rank = result->core->sizes.size(), repeat.dtype = result->dtype, repeat.adapter = result->device_index;
  if (!repeat.binds(kNew) || is_partial(result) || repeat.rank > kMostAxes) return false;
  for (int64_t i = 0; i < repeat.rank; ++i)
    repeat.sizes[i] = result->core->sizes[i], repeat.strides[i] = result->core->strides[i];
  return true;
}

// Whether each open number is in one constant, and it is plain which. If not, the repeat serves only these numbers.
bool find_numbers(Repeat& repeat, const Signature& signature) {
  uint32_t taken = 0;
  for (int i = 0; i < signature.open; ++i) {
    uint32_t matches = 0, bits = __builtin_bit_cast(uint32_t, float(signature.numbers[i]));
    for (uint32_t word = 0; word < repeat.steps->numbers; ++word)
      matches |= (repeat.constants[0][word] == bits) << word;
    if (repeat.count > 1 || __builtin_popcount(matches) != 1 || (taken & matches)) return false;
    taken |= matches, repeat.words[i] = __builtin_ctz(matches);
  }
  return true;
}

void serve_and_watch(const Repeater& repeater, const Signature& call, void* const* op, uint64_t keys, Stack* stack) {
  uint64_t signature = call.closed();
  discard(watched.recorded);
  watched = {signature};
  for (int i = 0; i < repeater.arguments; ++i)
    if (Value& value = stack->end()[i - repeater.arguments]; value.tag == Value::kTensor && value.tensor->is_directml())
      watched.tensors[i] = value.tensor, watched.cores[i] = value.tensor->core;
  has_only_allocated = true;
  repeater.python(op, keys, stack);
  bool is_alone = has_only_allocated && watched.signature == signature && watched.recorded;
  if (is_alone && complete(*watched.recorded, stack->end()[-1]) && take_turn()) {
    if (find_numbers(*watched.recorded, call)) watched.recorded->signature = call.hash;
    Repeat *&place = place_for(watched.recorded->signature), *evicted = place;
    place = watched.recorded, watched.recorded = evicted;
    give_up_turn();
  }
  discard(watched.recorded);
}

UNWIND_HANDLER(dml_leave_repeat, give_up_turn())

// The result, or null if Python must serve the call. It has the turn, and gives it up.
[[gnu::noinline]] Tensor* run_again(const Signature& call, const Value* arguments) {
  ON_UNWIND(dml_leave_repeat);
  Tensor* result = nullptr;
  Repeat* repeat = find(call.hash);
  for (int i = 0; repeat && i < call.open; ++i)
    repeat->constants[0][repeat->words[i]] = __builtin_bit_cast(uint32_t, float(call.numbers[i]));
  if (repeat || (call.open && (repeat = find(call.closed())))) {
    if (repeat->result != kNew) (result = arguments[repeat->result].tensor)->retain();
    else result = torch.allocate(repeat->rank, repeat->sizes, repeat->strides, repeat->dtype, repeat->adapter);
    repeat->for_each_tensor([&](Tensor*& tensor, int8_t place) {
      if (place != kKept) tensor = place == kNew ? result : arguments[place].tensor;
    });
    if (!record_natively(*repeat->carrier, repeat->steps, repeat->count)) result->release(), result = nullptr;
  }
  give_up_turn();
  return result;
}

// The signature must tell all that Python could: it lacks the values of a tensor on the CPU, and what autograd holds.
bool may_repeat(const Repeater& repeater, const Value& argument) {
  if (argument.tag == Value::kList)
    for (const Value& item : argument.list->items)
      if (item.tag == Value::kTensor) return false;
  if (argument.tag != Value::kTensor || !argument.tensor->is_defined()) return true;
  return (argument.tensor->is_directml() || !argument.tensor->rank) &&
         !(repeater.plain_keys && argument.tensor->autograd);
}

void repeat_kernel(Counted* functor, void* const* op, uint64_t keys, Stack* stack) {
  const Repeater& repeater = *(Repeater*)functor;
  Value* arguments = stack->end() - repeater.arguments;
  Signature signature(functor, repeater.leaves_open);
  signature.add(__atomic_load_n(&era, __ATOMIC_RELAXED));
  // Python fills new memory, which it must not be asked to do in the middle of a repeat.
  signature.known = !(repeater.plain_keys && keys & ~repeater.plain_keys) && !torch.fills_new_memory();
  for (int i = repeater.arguments - 1; i >= 0 && signature.known; --i) {
    signature.known = may_repeat(repeater, arguments[i]);
    signature.add(arguments[i]);
  }
  has_only_allocated = false;
  if (!signature.known) {
    repeater.python(op, keys, stack);
  } else if (Tensor* result = take_turn() ? run_again(signature, arguments) : nullptr) {
    stack->finish(arguments, result);
  } else {
    serve_and_watch(repeater, signature, op, keys, stack);
  }
  has_only_allocated = false;  // for a call that this one is a part of
}

}  // namespace

void note_recording(Carrier& carrier, const Step* steps, int count) {
  has_only_allocated &= !watched.recorded && count <= kMostSteps && !carrier.result;
  Repeat* repeat = has_only_allocated ? (Repeat*)malloc(sizeof(Repeat)) : nullptr;
  if (!(has_only_allocated = repeat)) return;
  *(watched.recorded = repeat) = {watched.signature, &carrier, count};
  for (int i = 0; i < count; ++i) {
    repeat->steps[i] = steps[i];
    if (steps[i].constants)
      repeat->steps[i].constants =
          (uint32_t*)__builtin_memcpy(repeat->constants[i], steps[i].constants, 4 * kConstants);
  }
  repeat->for_each_program(IUnknown::AddRef);
  // A copy, because releasing a tensor that Python knows would need its lock.
  repeat->for_each_tensor([](Tensor*& tensor, int8_t& place) {
    if ((place = watched.place_of(tensor->core)) == kKept) tensor = torch.shallow_copy(tensor);
  });
}

// A kernel with these fields, which lives for ever.
EXPORT void dml_make_repeater(const Repeater* fields, Kernel* kernel) { *kernel = {for_ever(*fields), repeat_kernel}; }

EXPORT void dml_forget_repeats() { __atomic_add_fetch(&era, 1, __ATOMIC_RELAXED); }
