// How attention's work is cut up, and dealt to the blocks.
#pragma once

#include "common.cuh"

constexpr int KEYS = 2 * PAGE;  // of a tile
constexpr int ROWS = WARPGROUPS * 64;  // of a task

struct Sequences {
  const int *query_starts, *key_lengths, *key_starts, *pages;
  int count, pages_stride;
};

// Some rows of one sequence and key/value head, and the tiles that they walk.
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
  });
}
