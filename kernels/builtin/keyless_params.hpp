// Query rows that see no key, whose LSE is the sink. Shared by host and device.
#pragma once

#ifndef __CUDACC_RTC__
#include <cmath>
#endif

#include "builtin/element.hpp"
#include "builtin/sequence_walk.hpp"

namespace foveal::builtin {

/// A tensor [B,H,S] or [B,H,S,W] to read.
struct HeadRows {
  const char* data;
  i64 stride_bytes[4];
  Element type;

  double at(i64 batch, i64 head, i64 token, i64 channel = 0) const {
    return load(type, data + batch * stride_bytes[0] + head * stride_bytes[1] + token * stride_bytes[2] +
                          channel * stride_bytes[3]);
  }
};

/// The results on the keys of other calls, as ring attention has them. All are null if there are none.
struct MergedResults {
  HeadRows sink;
  HeadRows lse;
  HeadRows out;
  HeadRows dout;
  i64 width;

  /// What a row gives to the sink's gradient: exp(sink - lse) (dlse - dO·O).
  double dsink(i64 batch, i64 head, i64 token, double dlse) const {
    if (lse.data == nullptr) return dlse;
    const auto logit = static_cast<float>(sink.at(batch, head, token));
    const auto total = static_cast<float>(lse.at(batch, head, token));
    if (total == logit) return dlse;
    double dot = 0;
    for (i64 i = 0; i < width; ++i) dot += out.at(batch, head, token, i) * dout.at(batch, head, token, i);
    return expf(logit - total) * (dlse - dot);
  }
};

/// The LSE [B,H,S] and the sink [H], or their gradients. Strides count elements, except the sink's.
struct KeylessParams {
  float* lse;  // as a gradient it may be null
  i64 batches;
  i64 heads;
  i64 batch_stride;
  i64 head_stride;
  i64 token_stride;
  Offsets offsets;
  char* sink;
  i64 sink_stride_bytes;
  Element sink_type;
  MergedResults merged = {};

  /// Each of `threads` threads does a share of a head's rows, those of the tokens that are in a sequence.
  void spread_sink(i64 head, int thread, int threads) const {
    const auto value = static_cast<float>(load(sink_type, sink + head * sink_stride_bytes));
    for_each_row(thread, threads, [&](i64 batch, i64 token) { row(batch, head, token) = value; });
  }

  double sum_rows(i64 head, int thread, int threads) const {
    double sum = 0;
    for_each_row(thread, threads, [&](i64 batch, i64 token) {
      sum += merged.dsink(batch, head, token, lse == nullptr ? 0 : row(batch, head, token));
    });
    return sum;
  }

  void add_to_sink(i64 head, double sum) const {
    char* address = sink + head * sink_stride_bytes;
    store(sink_type, address, load(sink_type, address) + sum);
  }

  float& row(i64 batch, i64 head, i64 token) const {
    return lse[batch * batch_stride + head * head_stride + token * token_stride];
  }

  template <class Visit>
  void for_each_row(int thread, int threads, const Visit& visit) const {
    for (i64 batch = 0; batch < batches; ++batch) {
      for (SequenceWalk walk(offsets); !walk.done();) {
        const TokenSpan span = walk.next();
        for (int token = span.begin + thread; token < span.end; token += threads) visit(batch, token);
      }
    }
  }
};

}  // namespace foveal::builtin
