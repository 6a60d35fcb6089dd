// torch's exceptions unwind through our frames, and a destructor would need a C++ runtime. So a function with something
// to put back names a handler of its own, which the system calls as it unwinds that frame.
#pragma once

#ifdef _WIN32
#define UNWIND_HANDLER(name, statement)     \
  extern "C" [[gnu::used]] int name() {     \
    statement;                              \
    return 1; /* ExceptionContinueSearch */ \
  }
#define ON_UNWIND(name) asm volatile(".seh_handler " #name ", @unwind")
#else
#define UNWIND_HANDLER(name, statement)                 \
  extern "C" [[gnu::used]] int name(int, int actions) { \
    if (actions & 2 /* _UA_CLEANUP_PHASE */) statement; \
    return 8; /* _URC_CONTINUE_UNWIND */                \
  }
// 0x1b gives its address as 32 relative bits.
#define ON_UNWIND(name) asm volatile(".hidden " #name "\n.cfi_personality 0x1b, " #name)
#endif
