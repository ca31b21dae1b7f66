// Ragged paged attention: stores the new keys and values, then reads the pages in place.

constexpr int64_t kQueryRows = 96;

// The running softmax of one query row.
struct Softmax {
  Floats sums;  // Each lane has its own positions' part of the sum.
  float top;
};

// Writes one head's bias for `width` keys, the first of which lies `offset` after the query.
INLINE void read_bias(const AttentionArgs& args, int64_t head, int64_t offset, int width,
                      float* bias) {
  const float* middle = args.by_distance + head * (2 * args.reach + 1) + args.reach;
  for (int i = 0; i < width; ++i) bias[i] = middle[std::clamp(offset + i, -args.reach, args.reach)];
}

// Turns `width` raw scores, of which [begin, end) are visible, into weights relative to the row's
// new maximum. Returns the factor by which the earlier blocks shrink.
INLINE float update_softmax(const AttentionArgs& args, float* scores, const float* bias, int width,
                            int begin, int end, Softmax& state) {
  const float scale = args.scale, cap = args.soft_cap;
  const bool all_visible = begin <= 0 && end >= width;
  Floats tops = splat(state.top);
  for (int i = 0; i < width; i += kLanes) {
    Floats score = load<Floats>(scores + i) * scale;
    if (cap > 0) score = cap * tanh_lanes(score / cap);
    if (args.by_distance) score += load<Floats>(bias + i);
    if (!all_visible) {
      const Ints column = lane_numbers() + i;
      score = ((column >= begin) & (column < end)) ? score : splat(-kInfinity);
    }
    tops = score > tops ? score : tops;
    store(scores + i, score);
  }
  const float top = max_lanes(tops);
  Floats sums{};
  for (int i = 0; i < width; i += kLanes) {
    const Floats weight = exp_nonpositive(load<Floats>(scores + i) - top);
    sums += weight;
    store(scores + i, weight);
  }
  const Floats shrink = exp_nonpositive(splat(state.top - top));
  state = {state.sums * shrink + sums, top};
  return shrink[0];
}

// Attends for `tokens` consecutive tokens and the query heads of one KV head: a row for each pair.
template <typename Head>
void attend_tile(const Head& paged, int64_t first_token, int64_t tokens) {
  using Left = typename Head::Left;
  const AttentionArgs& args = paged.args;
  const int64_t rows = tokens * args.group, dim = args.padded_dim;
  const int64_t value_dim = args.padded_value_dim();
  const auto head_of = [&](int64_t row) { return paged.head * args.group + row % args.group; };
  const auto index_of = [&](int64_t row) {
    return (first_token + row / args.group) * args.kv_heads * args.group + head_of(row);
  };

  thread_local std::vector<char> memory[5];
  Left* queries = grow<Left>(memory[0], rows * dim);
  float* sums = grow<float>(memory[1], rows * value_dim);
  float* scores = grow<float>(memory[2], rows * kKvBlock);
  Softmax* softmax = grow<Softmax>(memory[3], rows);
  constexpr bool kNarrows = !std::is_same_v<Left, float>;
  Left* weights =
      kNarrows ? grow<Left>(memory[4], rows * kKvBlock) : reinterpret_cast<Left*>(scores);
  std::memset(queries, 0, rows * dim * sizeof(Left));
  std::memset(sums, 0, rows * value_dim * sizeof(float));
  for (int64_t row = 0; row < rows; ++row) {
    narrow_all(args.queries + index_of(row) * args.head_dim, args.head_dim, queries + row * dim);
    softmax[row] = {Floats{}, std::numeric_limits<float>::lowest()};
    if (args.sinks) softmax[row] = {Floats{1}, args.sinks[head_of(row)]};
  }

  const int64_t first_position = paged.position_of(first_token);
  // One past the last position that the tile's nth token sees.
  const auto end_of = [&](int64_t n) {
    const int64_t own = first_position + n + (args.causal ? 1 : args.window);
    const int64_t given = args.ends ? args.ends[first_token + n] : 0;
    return std::min<int64_t>(std::max(own, given), args.kv_lens[paged.seq]);
  };
  const int64_t end = end_of(tokens - 1);
  int64_t start = std::max<int64_t>(0, first_position + 1 - args.window) / kPanel * kPanel;
  while (start < end) {
    const int64_t stop = std::min(end, (start / kKvBlock + 1) * kKvBlock);
    const int width = round_up(stop - start, kPanel);
    paged.score_keys(queries, rows, start, stop, scores);
    for (int64_t row = 0; row < rows; ++row) {
      const int64_t position = first_position + row / args.group;
      const int64_t visible_begin = std::max<int64_t>(0, position + 1 - args.window - start);
      float *row_scores = scores + row * kKvBlock, bias[kKvBlock];
      if (args.by_distance) read_bias(args, head_of(row), start - position, width, bias);
      const float shrink = update_softmax(args, row_scores, bias, width, visible_begin,
                                          end_of(row / args.group) - start, softmax[row]);
      paged.scale_weights(row_scores, start, stop);
      if (kNarrows) narrow_all(row_scores, width, weights + row * kKvBlock);
      for (float* sum = sums + row * value_dim; sum < sums + (row + 1) * value_dim; sum += kLanes) {
        store(sum, load<Floats>(sum) * shrink);
      }
    }
    paged.add_values(weights, rows, start, stop, sums);
    start = stop;
  }

  for (int64_t row = 0; row < rows; ++row) {
    float* out = args.out + index_of(row) * args.value_dim;
    const float inverse = 1 / sum_lanes(softmax[row].sums);
    for (int64_t d = 0; d < args.value_dim; ++d) out[d] = sums[row * value_dim + d] * inverse;
  }
}

template <typename Head>
void store_and_attend(const AttentionArgs& args) {
  parallel_for(args.keys ? args.seqs * args.kv_heads : 0, [&](int64_t task) {
    const Head paged{args, task / args.kv_heads, task % args.kv_heads};
    const int32_t* starts = args.query_starts + paged.seq;
    for (int64_t token = starts[0]; token < starts[1]; ++token) {
      const int64_t source = (token * args.kv_heads + paged.head) * args.head_dim;
      paged.store_token(paged.position_of(token), args.keys + source, args.values + source);
    }
  });

  struct Tile {
    int64_t seq, head, first_token, tokens;
  };
  std::vector<Tile> tiles;
  // More rows share the cost of transposing a latent page.
  const int64_t tile_rows = args.is_latent ? 2 * kQueryRows : kQueryRows;
  const int64_t tile_tokens = std::max<int64_t>(1, tile_rows / args.group);
  for (int64_t seq = 0; seq < args.seqs; ++seq) {
    const int64_t end = args.query_starts[seq + 1];
    // Head by head, so that consecutive tiles find the same keys in the cache.
    for (int64_t head = 0; head < args.kv_heads; ++head) {
      for (int64_t token = args.query_starts[seq]; token < end; token += tile_tokens) {
        tiles.push_back({seq, head, token, std::min(tile_tokens, end - token)});
      }
    }
  }
  parallel_for(tiles.size(), [&](int64_t task) {
    const Tile& tile = tiles[task];
    attend_tile(Head{args, tile.seq, tile.head}, tile.first_token, tile.tokens);
  });
}

template <typename Head>
void store_and_attend_any(const AttentionArgs& args) {
  args.is_latent ? store_and_attend<LatentHead<Head>>(args) : store_and_attend<Head>(args);
}

template <typename Element>
void attention(const AttentionArgs& args) {
  if (args.codes == Codes::kNone) return store_and_attend_any<PlainHead<Element>>(args);
  store_and_attend_any<CodedHead<Element>>(args);
}
