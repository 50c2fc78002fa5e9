// Counts the bytes of a process's CPU tensors from outside torch, whose allocator asks
// posix_memalign for an alignment of 64. It is loaded by LD_PRELOAD, and read through ctypes.
#include <errno.h>
#include <stddef.h>
#include <stdint.h>

extern void *__libc_memalign(size_t, size_t);
extern void __libc_free(void *);

typedef struct Block { void *address; size_t size; struct Block *next; } Block;
static Block pool[1 << 20], *spare, *table[1 << 16];
static long used, live, peak;
static volatile int lock;

static Block **bucket(void *address) {
  return &table[((uintptr_t)address >> 6) * 0x9E3779B97F4A7C15ull >> 48];
}

int posix_memalign(void **result, size_t alignment, size_t size) {
  void *address = __libc_memalign(alignment, size);
  if (!address) return ENOMEM;
  *result = address;
  if (alignment != 64) return 0;
  while (__sync_lock_test_and_set(&lock, 1)) {}
  Block *block = spare ? spare : &pool[used++];
  if (spare) spare = spare->next;
  *block = (Block){address, size, *bucket(address)};
  *bucket(address) = block;
  if ((live += size) > peak) peak = live;
  __sync_lock_release(&lock);
  return 0;
}

void free(void *address) {
  if (address && (uintptr_t)address % 64 == 0) {
    while (__sync_lock_test_and_set(&lock, 1)) {}
    Block **link = bucket(address);
    while (*link && (*link)->address != address) link = &(*link)->next;
    if (*link) {
      Block *block = *link;
      *link = block->next, live -= block->size, block->next = spare, spare = block;
    }
    __sync_lock_release(&lock);
  }
  __libc_free(address);
}

// The highest count since the last call.
long meter_take_peak(void) {
  long highest = peak;
  peak = live;
  return highest;
}
