package svdllm;

import java.nio.charset.StandardCharsets;

/** A model with one conversation. Threads or a context of 0 mean the default. */
public final class Session implements AutoCloseable {
    static {
        System.loadLibrary("svdllm_jni");
    }

    private long handle;

    public Session(String path, int threads, int context) {
        handle = open((path + '\0').getBytes(StandardCharsets.UTF_8), threads, context);
    }

    /** For an uncompressed APK asset: pass the descriptor, start offset and length of its AssetFileDescriptor. */
    public Session(int fd, long offset, long length, int threads, int context) {
        handle = openFd(fd, offset, length, threads, context);
    }

    public synchronized void feed(int... ids) {
        feed(live(), java.util.Objects.requireNonNull(ids));
    }

    /** A temperature of 0 takes the likeliest token. A topK of 0, a topP of 1 and a repeatPenalty of 1 are off. */
    public synchronized int sample(float temperature, int topK, float topP, float repeatPenalty) {
        return sample(live(), temperature, topK, topP, repeatPenalty);
    }

    public synchronized boolean isStop(int token) {
        return isStop(live(), token);
    }

    /** The UTF-8 that a token adds. A character can span tokens. */
    public synchronized byte[] bytes(int token) {
        return bytes(live(), token);
    }

    public synchronized void reset() {
        reset(live());
    }

    @Override
    public synchronized void close() {
        if (handle != 0) free(handle);
        handle = 0;
    }

    private long live() {
        if (handle == 0) throw new IllegalStateException("the session is closed");
        return handle;
    }

    private static native long open(byte[] path, int threads, int context);
    private static native long openFd(int fd, long offset, long length, int threads, int context);
    private static native void feed(long handle, int[] ids);
    private static native int sample(long handle, float temperature, int topK, float topP, float repeatPenalty);
    private static native boolean isStop(long handle, int token);
    private static native byte[] bytes(long handle, int token);
    private static native void reset(long handle);
    private static native void free(long handle);
}
