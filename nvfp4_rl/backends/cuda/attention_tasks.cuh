// How attention's work is cut up, and dealt out.
#pragma once

#include "common.cuh"

constexpr int KEYS = 2 * PAGE;  // of a tile

struct Sequences {
  const int *query_starts, *key_lengths, *key_starts, *pages;
  int count, pages_stride;
  Worker worker;  // whose tasks are meant
};

// Some ROWS of one sequence and key/value head, and the tiles that they walk.
struct Task {
  int sequence, first_token, queries, keys;
  int kv_head, first_row, first_tile, end_tile;

  int row_tiles() const { return cdiv(queries * GROUP, ROWS); }
  int position(int row) const { return keys - queries + min(row / GROUP, queries - 1); }
};

template <class Work>
void for_own_tasks(const Sequences& sequences, Work work) {
  const auto of_sequence = [&](int sequence) {
    const int start = sequences.query_starts[sequence];
    return Task{sequence, start, sequences.query_starts[sequence + 1] - start, sequences.key_lengths[sequence]};
  };
  const auto count = [&](int sequence) {
    const Task task = of_sequence(sequence);
    return task.row_tiles() * KV_HEADS * (SPLIT ? cdiv(task.keys, CHUNK) : 1);
  };
  for_own_places(sequences.count, count, [&](int sequence, u32 place) {
    Task task = of_sequence(sequence);
    const u32 row_tiles = task.row_tiles();
    task.first_row = (row_tiles - 1 - place % row_tiles) * ROWS;  // the longest first
    task.kv_head = place / row_tiles % KV_HEADS;
    task.first_tile = place / row_tiles / KV_HEADS * (CHUNK / KEYS);
    task.end_tile = SPLIT ? min(task.first_tile + CHUNK / KEYS, cdiv(task.keys, KEYS))
                          : task.position(task.first_row + ROWS - 1) / KEYS + 1;
    work(task);
  }, sequences.worker);
}

// For a warp that requests tiles. Calls `request(task, slot, number, are_values)` for each tile's keys, and then for its
// values. The slot is the first of one `half` of the tile.
template <class Request>
void for_own_pages(const Sequences& sequences, int half, Request request) {
  u32 number = 0;
  for_own_tasks(sequences, [&](const Task& task) {
    for (int tile = task.first_tile; tile < task.end_tile; ++tile) {
      const int page = min(2 * tile + half, (task.keys - 1) / PAGE);
      const int slot = PAGED ? sequences.pages[task.sequence * sequences.pages_stride + page] * PAGE
                             : sequences.key_starts[task.sequence] + page * PAGE;
      if (!PAGED || (tile + 1) * KEYS > task.position(0)) await_inputs();  // earlier steps wrote the others
      UNROLL for (int part = 0; part < 2; ++part) {
        request(task, slot, number++, part == 1);
        __syncwarp();
      }
    }
  });
  await_inputs();  // even without a task, or the next kernel could overtake the one before
}
