package com.example.tensorkiln;

import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.channels.FileChannel;
import java.util.Objects;

/** A model compiled with {@code --name predictor}. Its dimensions and tensors are in the order of predictor.h. */
public final class Predictor implements AutoCloseable {
    static {
        System.loadLibrary("predictor_jni");
    }

    /** The library reads these in place, so they must not be collected while it is open. */
    private ByteBuffer weights;
    private long handle;

    /** Maps predictor.weights, which is a part of this file. The channel may be closed afterwards. */
    public Predictor(FileChannel file, long offset, long length, int threads) throws IOException {
        weights = file.map(FileChannel.MapMode.READ_ONLY, offset, length);
        handle = nativeOpen(weights, threads);
    }

    /** Memory for a tensor, which the library uses with no copy. */
    public static ByteBuffer allocate(int bytes) {
        return ByteBuffer.allocateDirect(bytes).order(ByteOrder.nativeOrder());
    }

    /** Sets the sizes for the runs that follow. With none, each dimension, if there are any, gets its typical size. */
    public synchronized void prepare(long... dimensions) {
        nativePrepare(openHandle(), Objects.requireNonNull(dimensions));
    }

    public synchronized long[] outputShape(int index) {
        return nativeOutputShape(openHandle(), index);
    }

    /** Blocks, so keep it off the main thread. Each tensor starts at the start of its buffer, whatever its position. */
    public synchronized void run(ByteBuffer[] inputs, ByteBuffer[] outputs) {
        for (ByteBuffer output : outputs) {
            if (output.isReadOnly()) throw new IllegalArgumentException("an output's buffer is read-only");
        }
        nativeRun(openHandle(), Objects.requireNonNull(inputs), outputs);
    }

    @Override
    public synchronized void close() {
        nativeClose(handle);
        handle = 0;
        weights = null;
    }

    private long openHandle() {
        if (handle == 0) throw new IllegalStateException("the model is closed");
        return handle;
    }

    private static native long nativeOpen(ByteBuffer weights, int threads);

    private static native void nativePrepare(long handle, long[] dimensions);

    private static native long[] nativeOutputShape(long handle, int index);

    private static native void nativeRun(long handle, ByteBuffer[] inputs, ByteBuffer[] outputs);

    private static native void nativeClose(long handle);
}
