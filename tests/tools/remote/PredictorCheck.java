import com.example.tensorkiln.Predictor;
import java.nio.ByteBuffer;
import java.nio.channels.FileChannel;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;

/** Takes the weights' offset and length in the file `apk`, and then the dimensions. Prints each refusal. */
public class PredictorCheck {
    public static void main(String[] words) throws Exception {
        long[] numbers = Arrays.stream(words).mapToLong(Long::parseLong).toArray();
        ByteBuffer[] inputs = new ByteBuffer[2], outputs = new ByteBuffer[2];
        Predictor model;
        try (FileChannel apk = FileChannel.open(Path.of("apk"))) {
            refused(() -> new Predictor(apk, numbers[0], numbers[1] - 1, 1));
            model = new Predictor(apk, numbers[0], numbers[1], 2);
        }
        System.gc();
        refused(() -> model.run(inputs, new ByteBuffer[0]));
        refused(() -> model.prepare(1));
        refused(() -> model.prepare(-1, 8, 8, 1));
        model.prepare();
        model.prepare(Arrays.copyOfRange(numbers, 2, numbers.length));
        for (int i = 0; i < 2; i++) {
            byte[] content = Files.readAllBytes(Path.of("in" + i));
            inputs[i] = Predictor.allocate(content.length).put(content);
            outputs[i] = Predictor.allocate((int) Arrays.stream(model.outputShape(i)).reduce(4, (a, b) -> a * b));
        }
        refused(() -> model.run(inputs, new ByteBuffer[] {outputs[0], Predictor.allocate(4)}));
        model.run(inputs, outputs);
        for (int i = 0; i < 2; i++) {
            byte[] content = new byte[outputs[i].capacity()];
            outputs[i].get(content);
            Files.write(Path.of("out" + i), content);
        }
        model.close();
        model.close();
        refused(() -> model.run(inputs, outputs));
    }

    interface Action {
        void run() throws Exception;
    }

    static void refused(Action action) throws Exception {
        try {
            action.run();
            System.out.println("accepted");
        } catch (IllegalArgumentException | IllegalStateException error) {
            System.out.println(error.getMessage());
        }
    }
}
