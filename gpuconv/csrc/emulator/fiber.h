// Switching stacks. `swapcontext` also saves the signal mask, with a system call, so x86-64 gets a bare switch.
#pragma once

#include <cstddef>

#if defined(__x86_64__)

namespace emulator {

struct Fiber {
  void* stack_pointer;

  void prepare(char* stack, size_t size, void (*start)()) {
    // Six registers to pop, then `start` to return to, with the alignment that a call would leave.
    void** top = reinterpret_cast<void**>(stack + size);
    top[-1] = nullptr;
    top[-2] = reinterpret_cast<void*>(start);
    stack_pointer = top - 8;
  }
};

[[gnu::naked, gnu::noipa]] static void switch_fiber(Fiber* /*from*/, Fiber* /*to*/) {
  asm("push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15;"
      "mov %rsp, (%rdi); mov (%rsi), %rsp;"
      "pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp; ret");
}

}  // namespace emulator

#else

#include <ucontext.h>

namespace emulator {

struct Fiber {
  ucontext_t context;

  void prepare(char* stack, size_t size, void (*start)()) {
    getcontext(&context);
    context.uc_stack = {stack, 0, size};
    makecontext(&context, start, 0);
  }
};

static void switch_fiber(Fiber* from, Fiber* to) { swapcontext(&from->context, &to->context); }

}  // namespace emulator

#endif
