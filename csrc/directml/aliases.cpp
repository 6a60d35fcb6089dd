// Makes a view that shares a buffer share its bookkeeping too (see docs/directml.md).
//
// torch-directml keeps a view at an offset as a copy, which it writes back after a write and refreshes when its
// base's version moves. Any other view, an "alias", shares its owner's buffer but not its version or its way back.
// So a write through an alias never reaches a copy's base, and leaves the copies of its owner stale.
#include <stdint.h>

#include "../export.h"

namespace {

// Slots of the core, the COM object in each tensor. The destructors follow, and type information comes before.
enum { kRelease = 2, kMakeAlias = 8, kRefresh = 10, kWriteBack, kGetBuffer = 19, kGetCopySource, kGetCopyTarget };
enum { kAttach = 22, kGetAttached, kNextVersion, kGetVersion, kSetVersion, kSlots = 29, kTypeSlots = 2 };

struct Core {
  void* const* methods;
};

void* const* stock;  // torch-directml's methods
void* alias_table[kTypeSlots + kSlots];
void** const alias_methods = alias_table + kTypeSlots;
int32_t (*make_stock_alias)(Core*, Core**);

template <int slot, class... Args> int32_t call(void* const* methods, Core* core, Args... args) {
  return ((int32_t(*)(Core*, Args...))methods[slot])(core, args...);
}

// An alias holds its owner where a copy holds its way back, so that torch-directml's destructor releases it.
Core* owner_of(Core* core) {
  if (core->methods != alias_methods) return core;
  Core* owner;
  call<kGetAttached>(stock, core, &owner);
  call<kRelease>(stock, owner);
  return owner;
}

template <int slot, class... Args> int32_t ask_owner(Core* alias, Args... args) {
  return call<slot>(stock, owner_of(alias), args...);
}

// The whole owner is written back, so it must be fresh before an alias writes a part of it.
template <int slot> int32_t refresh_first(Core* alias, void** resource, uint64_t* offset, uint64_t* size) {
  ask_owner<kRefresh>(alias);
  return call<slot>(stock, alias, resource, offset, size);
}

int32_t stop_being_an_alias(Core* alias, void* way_back) {
  alias->methods = stock;
  return call<kAttach>(stock, alias, way_back);
}

int32_t make_alias(Core* core, Core** alias) {
  int32_t result = make_stock_alias(core, alias);
  if (result >= 0) call<kAttach>(stock, *alias, owner_of(core)), (*alias)->methods = alias_methods;
  return result;
}

}  // namespace

// Once, with any core. Returns the entry that dml_link_aliases writes to.
EXPORT void* const* dml_prepare_aliases(const Core* core) {
  stock = core->methods;
  make_stock_alias = (int32_t(*)(Core*, Core**))stock[kMakeAlias];
  for (int slot = -kTypeSlots; slot < kSlots; ++slot) alias_methods[slot] = stock[slot];
  alias_methods[kMakeAlias] = (void*)make_alias;
  alias_methods[kRefresh] = (void*)ask_owner<kRefresh>;
  alias_methods[kWriteBack] = (void*)ask_owner<kWriteBack>;
  alias_methods[kGetBuffer] = (void*)refresh_first<kGetBuffer>;
  alias_methods[kGetCopyTarget] = (void*)refresh_first<kGetCopyTarget>;
  alias_methods[kAttach] = (void*)stop_being_an_alias;
  alias_methods[kGetAttached] = (void*)ask_owner<kGetAttached, void**>;
  alias_methods[kNextVersion] = (void*)ask_owner<kNextVersion>;
  alias_methods[kGetVersion] = (void*)ask_owner<kGetVersion>;
  alias_methods[kSetVersion] = (void*)ask_owner<kSetVersion, uint32_t>;
  return stock + kMakeAlias;
}

// Whether new aliases are linked to their owners. Those that are stay so.
EXPORT void dml_link_aliases(int32_t on) {
  __atomic_store_n((void**)stock + kMakeAlias, on ? (void*)make_alias : (void*)make_stock_alias, __ATOMIC_RELEASE);
}

EXPORT int32_t dml_is_alias(const Core* core) { return core->methods == alias_methods; }
