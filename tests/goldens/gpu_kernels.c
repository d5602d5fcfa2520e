TK_KERNEL(32) tk_blocks_aab424a2ab5c(TK_GLOBAL char * base0, uint64_t offset0, TK_GLOBAL char * base1, uint64_t offset1, int32_t size0) {
  TK_GLOBAL const float *const in_0 = (TK_GLOBAL const float *)(base0 + offset0);
  TK_GLOBAL float *const result_0 = (TK_GLOBAL float *)(base1 + offset1);
  TK_SCRATCH(128);
  const int32_t task = TK_BLOCK;
  {
    const int32_t thread_0 = TK_THREAD;
    const int32_t rows_0 = task;
    const int32_t at_0 = tk_quotient(thread_0, 8);
    const int32_t row_0 = at_0;
    const int32_t at_1 = tk_remainder(thread_0, 8);
    const int32_t member_0 = at_1;
    TK_AWAIT_EARLIER_KERNELS;
    float preloaded_0[8];
    const int64_t at_2 = tk_min((int64_t)size0 - 1, (int64_t)row_0 + 4*(int64_t)rows_0);
    #pragma unroll 2
    for (int32_t turn_0 = 0; turn_0 < 2; turn_0++) {
      TK_VECTOR(float, 4, uint4) v_0;
      v_0.raw = *(TK_GLOBAL uint4 *)&in_0[4*(int64_t)member_0 + 32*(int64_t)turn_0 + 64*(int64_t)at_2];
      const float v_1 = v_0.at[0] * v_0.at[0];
      const float v_2 = v_0.at[1] * v_0.at[1];
      const float v_3 = v_0.at[2] * v_0.at[2];
      const float v_4 = v_0.at[3] * v_0.at[3];
      preloaded_0[4*turn_0] = v_1;
      preloaded_0[4*turn_0 + 1] = v_2;
      preloaded_0[4*turn_0 + 2] = v_3;
      preloaded_0[4*turn_0 + 3] = v_4;
    }
    float total_0[1];
    float total_parts_0[4];
    #pragma unroll 4
    for (int32_t total_parts0_0 = 0; total_parts0_0 < 4; total_parts0_0++) {
      total_parts_0[total_parts0_0] = 0.0f;
    }
    #pragma unroll 2
    for (int32_t turn_1 = 0; turn_1 < 2; turn_1++) {
      {
        const float v_5 = total_parts_0[0];
        const float v_6 = preloaded_0[4*turn_1];
        const float v_7 = v_5 + v_6;
        const float v_8 = total_parts_0[1];
        const float v_9 = preloaded_0[4*turn_1 + 1];
        const float v_10 = v_8 + v_9;
        const float v_11 = total_parts_0[2];
        const float v_12 = preloaded_0[4*turn_1 + 2];
        const float v_13 = v_11 + v_12;
        const float v_14 = total_parts_0[3];
        const float v_15 = preloaded_0[4*turn_1 + 3];
        const float v_16 = v_14 + v_15;
        total_parts_0[0] = v_7;
        total_parts_0[1] = v_10;
        total_parts_0[2] = v_13;
        total_parts_0[3] = v_16;
      }
    }
    const float v_17 = total_parts_0[0];
    const float v_18 = total_parts_0[1];
    const float v_19 = v_17 + v_18;
    const float v_20 = total_parts_0[2];
    const float v_21 = v_19 + v_20;
    const float v_22 = total_parts_0[3];
    const float v_23 = v_21 + v_22;
    total_0[0] = v_23;
    TK_LOCAL float *const total_posted_0 = (TK_LOCAL float *)(scratch + 0);
    const float v_24 = total_0[0];
    total_posted_0[thread_0] = v_24;
    TK_BARRIER;
    const float v_25 = total_posted_0[8*at_0];
    const float v_26 = total_posted_0[8*at_0 + 1];
    const float v_27 = v_25 + v_26;
    const float v_28 = total_posted_0[8*at_0 + 2];
    const float v_29 = v_27 + v_28;
    const float v_30 = total_posted_0[8*at_0 + 3];
    const float v_31 = v_29 + v_30;
    const float v_32 = total_posted_0[8*at_0 + 4];
    const float v_33 = v_31 + v_32;
    const float v_34 = total_posted_0[8*at_0 + 5];
    const float v_35 = v_33 + v_34;
    const float v_36 = total_posted_0[8*at_0 + 6];
    const float v_37 = v_35 + v_36;
    const float v_38 = total_posted_0[8*at_0 + 7];
    const float v_39 = v_37 + v_38;
    total_0[0] = v_39;
    {
      const int32_t turn_2 = 0;
      if (-(int64_t)row_0 + (int64_t)size0 - 4*(int64_t)rows_0 - 1 >= 0 && -member_0 - 8*turn_2 >= 0) {
        const float v_40 = total_0[0];
        result_0[at_2] = v_40;
      }
    }
  }
}
