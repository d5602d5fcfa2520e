package com.example.tensorkiln;

import android.content.res.AssetFileDescriptor;
import android.content.res.AssetManager;
import java.io.FileInputStream;
import java.io.IOException;

/** The only part that needs Android. */
public final class PredictorAssets {
    private PredictorAssets() {}

    /** The asset must be stored uncompressed, or openFd throws. */
    public static Predictor open(AssetManager assets, int threads) throws IOException {
        try (AssetFileDescriptor asset = assets.openFd("predictor.weights");
                FileInputStream apk = new FileInputStream(asset.getFileDescriptor())) {
            return new Predictor(apk.getChannel(), asset.getStartOffset(), asset.getDeclaredLength(), threads);
        }
    }
}
