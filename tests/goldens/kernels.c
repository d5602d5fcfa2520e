void tk_contraction_3c2ca80f40d7(void *const *buffers, const int64_t *sizes, int64_t task, void *scratch) {
  const float *const in_0 = buffers[0];
  const float *const weights_0 = buffers[1];
  float *const out_0 = buffers[2];
  {
    uintptr_t ahead_0 = (uintptr_t)weights_0 + (512);
    {
      _Alignas(64) float product_0[80];
      #pragma GCC unroll 4
      for (int64_t product_i1_0 = 0; product_i1_0 < 4; product_i1_0++) {
        #pragma GCC unroll 2
        for (int64_t product_i2_o_0 = 0; product_i2_o_0 < 2; product_i2_o_0++) {
          TK_STORE(f32x8, &product_0[8*product_i2_o_0 + 16*product_i1_0], TK_SPLAT(f32x8, 0.0f));
        }
      }
      for (int64_t product_k_o_0 = 0; product_k_o_0 < 2; product_k_o_0++) {
        __builtin_prefetch((const void *)ahead_0, 0, 2);
        ahead_0 += 64;
        #pragma GCC unroll 4
        for (int64_t product_k_i_0 = 0; product_k_i_0 < 4; product_k_i_0++) {
          #pragma GCC unroll 4
          for (int64_t product_i1_1 = 0; product_i1_1 < 4; product_i1_1++) {
            #pragma GCC unroll 2
            for (int64_t product_i2_o_1 = 0; product_i2_o_1 < 2; product_i2_o_1++) {
              const float v_0 = in_0[product_k_i_0 + 4*product_k_o_0 + 8*product_i1_1];
              const f32x8 v_1 = TK_LOAD(f32x8, &weights_0[8*product_i2_o_1 + 16*product_k_i_0 + 64*product_k_o_0]);
              const f32x8 v_2 = TK_LOAD(f32x8, &product_0[8*product_i2_o_1 + 16*product_i1_1]);
              const f32x8 v_3 = TK_FMA(TK_SPLAT(f32x8, v_0), v_1, v_2);
              TK_STORE(f32x8, &product_0[8*product_i2_o_1 + 16*product_i1_1], v_3);
            }
          }
          TK_KEEP_ORDER;
        }
      }
      #pragma GCC unroll 4
      for (int64_t out_i1_i_0 = 0; out_i1_i_0 < 4; out_i1_i_0++) {
        #pragma GCC unroll 2
        for (int64_t out_i2_i_o_0 = 0; out_i2_i_o_0 < 2; out_i2_i_o_0++) {
          const f32x8 v_4 = TK_LOAD(f32x8, &product_0[16*out_i1_i_0 + 8*out_i2_i_o_0]);
          const f32x8 v_5 = TK_MAX_F32(TK_SPLAT(f32x8, 0.0f), v_4);
          TK_STORE(f32x8, &out_0[16*out_i1_i_0 + 8*out_i2_i_o_0], v_5);
        }
      }
    }
  }
}

void tk_reduce_4db4f9c32721(void *const *buffers, const int64_t *sizes, int64_t task, void *scratch) {
  const float *const in_0 = buffers[0];
  float *const out_0 = buffers[1];
  for (int64_t out_i0_i_0 = 0; out_i0_i_0 < 4; out_i0_i_0++) {
    {
      _Alignas(64) float total_0[17];
      {
        _Alignas(64) float total_totals_0[32];
        TK_STORE(f32x8, &total_totals_0[0], TK_SPLAT(f32x8, 0.0f));
        TK_STORE(f32x8, &total_totals_0[8], TK_SPLAT(f32x8, 0.0f));
        #pragma GCC unroll 2
        for (int64_t total_r0_i_o_0 = 0; total_r0_i_o_0 < 2; total_r0_i_o_0++) {
          const f32x8 v_0 = TK_LOAD(f32x8, &total_totals_0[8*total_r0_i_o_0]);
          const f32x8 v_1 = TK_LOAD(f32x8, &in_0[8*total_r0_i_o_0 + 16*out_i0_i_0]);
          const f32x8 v_2 = v_0 + v_1;
          TK_STORE(f32x8, &total_totals_0[8*total_r0_i_o_0], v_2);
        }
        const f32x8 v_3 = TK_LOAD(f32x8, &total_totals_0[0]);
        const f32x8 v_4 = TK_LOAD(f32x8, &total_totals_0[8]);
        const f32x8 v_5 = v_3 + v_4;
        TK_STORE(f32x8, &total_totals_0[0], v_5);
        const f32x4 v_6 = TK_LOAD(f32x4, &total_totals_0[0]);
        const f32x4 v_7 = TK_LOAD(f32x4, &total_totals_0[4]);
        const f32x4 v_8 = v_6 + v_7;
        TK_STORE(f32x4, &total_totals_0[0], v_8);
        const f32x2 v_9 = TK_LOAD(f32x2, &total_totals_0[0]);
        const f32x2 v_10 = TK_LOAD(f32x2, &total_totals_0[2]);
        const f32x2 v_11 = v_9 + v_10;
        TK_STORE(f32x2, &total_totals_0[0], v_11);
        const float v_12 = total_totals_0[0];
        const float v_13 = total_totals_0[1];
        const float v_14 = v_12 + v_13;
        total_totals_0[0] = v_14;
        const float v_15 = total_totals_0[0];
        total_0[0] = v_15;
      }
      const float v_16 = total_0[0];
      out_0[out_i0_i_0] = v_16;
    }
  }
}
