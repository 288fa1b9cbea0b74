// Objects that clients hold by pointer. Their memory is recycled and never freed, so making one is
// quick, and using a destroyed one is an error and not a crash.
#pragma once

#include <atomic>
#include <mutex>
#include <thread>

#include "runtime/error.h"

namespace emulator {

class SpinLock {
 public:
  void lock() {
    while (held_.exchange(true, std::memory_order_acquire)) std::this_thread::yield();
  }
  void unlock() { held_.store(false, std::memory_order_release); }

 private:
  std::atomic<bool> held_ = false;
};

// T names itself in T::kName. A recycled object keeps its members, and so their capacity.
template <class T>
class Handle {
 public:
  static T* create() {
    T* object;
    {
      std::lock_guard guard(lock_);
      ++live_;
      if ((object = unused_)) unused_ = object->next_unused_;
    }
    if (!object) object = new T;
    ++object->life_;
    return object;
  }

  static T& get(const T* object) {
    require(object, kNullPointer, "the ", T::kName, " is null");
    require(object->life_ % 2, kBadArgument, "the ", T::kName, " has been destroyed");
    return *const_cast<T*>(object);
  }

  void destroy() {
    ++life_;
    std::lock_guard guard(lock_);
    --live_;
    next_unused_ = unused_;
    unused_ = static_cast<T*>(this);
  }

  static int64_t live() {
    std::lock_guard guard(lock_);
    return live_;
  }

  // Odd while the object lives, and different in each of its lives.
  uint64_t life() const { return life_; }

 private:
  static inline SpinLock lock_;
  static inline T* unused_ = nullptr;
  static inline int64_t live_ = 0;
  T* next_unused_ = nullptr;
  uint64_t life_ = 0;
};

}  // namespace emulator
