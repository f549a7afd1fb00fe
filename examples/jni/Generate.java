import java.util.Arrays;
import svdllm.Session;

/** java Generate MODEL.gguf COUNT ID...: continue token ids greedily, and print the text. */
public final class Generate {
    public static void main(String[] args) throws java.io.IOException {
        try (Session session = new Session(args[0], 0, 0)) {
            session.feed(Arrays.stream(args).skip(2).mapToInt(Integer::parseInt).toArray());
            for (int left = Integer.parseInt(args[1]); left > 0; left--) {
                int token = session.sample(0, 0, 1, 1);
                if (session.isStop(token)) break;
                System.out.write(session.bytes(token));
                System.out.flush();
                session.feed(token);
            }
        }
    }
}
